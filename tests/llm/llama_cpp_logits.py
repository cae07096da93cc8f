"""Records the logits that llama.cpp gives for each small file. Its argument is `llama-debug`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import small_files

RECORD = Path(__file__).with_suffix(".json")
PROMPT = "Far-off positions turn slowly, so this prompt is longer than one chunk of 64 tokens."
KEPT = 24  # of the last token's logits


def logits_of(program, case):
    with tempfile.TemporaryDirectory() as folder:
        path = small_files.write(f"{folder}/model.gguf", case)
        options = "--save-logits", "--logits-output-dir", folder, "-fa", "off"
        subprocess.run([program, "-m", path, "-p", PROMPT, *options], check=True)
        logits = np.fromfile(f"{folder}/llamacpp-model.bin", np.float32)
        return [round(float(each), 4) for each in logits[:KEPT]]


if __name__ == "__main__":
    rows = (f'  "{case}": {json.dumps(logits_of(sys.argv[1], case))}' for case in small_files.CASES)
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
