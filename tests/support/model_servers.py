"""Ollama and llama.cpp on loopback, as `.ci/model-servers` installs them, with real models behind them."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.servers import free_port, wait_for_port

HOME = Path(__file__).parents[2] / ".cache" / "model-servers"
TEXT_MODEL = HOME / "SmolLM2-360M-Instruct.gguf"
VISION_MODEL = HOME / "SmolVLM-256M-Instruct.gguf"
PROJECTOR = HOME / "SmolVLM-256M-Instruct.mmproj.gguf"
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
# With more threads than idle cores these servers get many times slower.
THREADS = 2 if os.getloadavg()[0] < len(os.sched_getaffinity(0)) else 1


def program(name):
    path = HOME / ("ollama" if name == "ollama" else "llama.cpp") / "bin" / name
    assert path.exists() and VISION_MODEL.exists(), "The model servers are missing. Run .ci/model-servers."
    return path


@contextmanager
def running(command, port, env=None):
    with subprocess.Popen(list(map(str, command)), env=env) as process:
        try:
            wait_for_port(port, process)
            yield process
        finally:
            process.terminate()  # which lets Ollama end its model's process too


@contextmanager
def llama_server(model, *options):
    """The server's address, once it has loaded the model."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["-c", 2048, "-t", THREADS, "--temp", 0, "--seed", 1, "--no-warmup", *options]
    with running(command, port) as process:
        while httpx2.get(f"{url}/health", timeout=60, trust_env=False).status_code != 200:
            assert process.poll() is None, "llama-server could not load the model"
            time.sleep(0.1)
        yield url


@contextmanager
def ollama(folder, **modelfiles):
    """The server's address, once it has a model of each name. `folder` takes the Modelfiles."""
    host = f"127.0.0.1:{(port := free_port())}"
    env = {
        "HOME": str(HOME / "ollama-home"),
        "OLLAMA_HOST": host,
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",
    }
    (HOME / "ollama-home").mkdir(exist_ok=True)
    with running([program("ollama"), "serve"], port, env):
        for name, text in modelfiles.items():
            sampling = f"PARAMETER temperature 0\nPARAMETER seed 1\nPARAMETER num_thread {THREADS}"
            (modelfile := folder / f"{name}.Modelfile").write_text(f"{text}\n{sampling}\n")
            create = [program("ollama"), "create", name, "-f", modelfile]
            made = subprocess.run(create, env=env, capture_output=True, text=True)
            assert made.returncode == 0, made.stderr[-500:]
        yield host
