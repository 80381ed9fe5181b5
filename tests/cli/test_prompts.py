import json
from pathlib import Path


def test_copy_keeps_edits_unless_forced_and_the_chat_uses_them(cli, host):
    assert set(json.loads(cli("prompts", "copy", "a/mine", "--json").stdout).values()) == {"copied"}
    edited, resaved = Path("a/mine/final_composer.j2"), Path("a/mine/router_decision.j2")
    edited.write_text("Like a pirate: {{ user_message }}")
    resaved.write_text(resaved.read_text(), encoding="utf-8-sig", newline="\r\n")

    assert [
        line.split()[:2]
        for line in cli("prompts", "copy", "a/mine").stdout.splitlines()
        if "same" not in line
    ] == [["kept", str(edited)]]
    done = cli("prompts", "check", "a/mine", "--json")
    assert (done.exit_code, json.loads(done.stdout)) == (0, {"changed": ["final_composer"], "error": None})
    host.build()
    cli("chat", "-p", "host", "--prompts", "a/mine", typed="Hi\n")
    assert "Like a pirate: Hi" in host.llm.calls[-1].text

    assert "replaced" in cli("prompts", "copy", "a/mine", "--force").stdout
    assert "pirate" not in edited.read_text()


def test_check_names_a_fault_and_does_not_pass_an_empty_folder(cli):
    assert cli("prompts", "check", ".").exit_code == 1
    Path("final_composer.j2").write_text("{{ user_mesage }}")
    done = cli("prompts", "check", ".")
    assert (done.exit_code, "Did you mean `user_message`?" in done.stdout) == (1, True)


def test_copy_does_not_shadow_an_edit_whose_suffix_is_in_upper_case(cli):
    Path("mine").mkdir()
    Path("mine/final_composer.J2").write_text("Be brief.")
    assert "kept      mine/final_composer.J2" in cli("prompts", "copy", "mine").stdout
    assert "templates: final_composer." in cli("prompts", "check", "mine").stdout
