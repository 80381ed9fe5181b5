import pytest

from toolaware.errors import ConfigError
from toolaware.guards.redactor import Redactor
from toolaware.redaction import NERDetector


@pytest.fixture(scope="module")
def redactor():
    return Redactor(detectors=[NERDetector()])


@pytest.mark.heavy
def test_names_and_places_go_and_stay_gone(redactor):
    once = redactor.redact(
        {"note": "My name is Wolfgang Schmidt and I live in Berlin.\\nMaria called. \ud800"}
    )
    assert once == {"note": "My name is [PERSON_1] and I live in [LOCATION_1].\\n[PERSON_2] called. \ud800"}
    assert redactor.redact(once) == once


@pytest.mark.heavy
def test_a_text_longer_than_the_models_limit_is_read_to_its_end(redactor):
    filler = "The meeting was moved to the next day. " * 60
    assert redactor.redact(filler + "Please tell Sarah Connor.") == filler + "Please tell [PERSON_1]."


def test_a_folder_without_a_model_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="NERDetector"):
        NERDetector(tmp_path)
