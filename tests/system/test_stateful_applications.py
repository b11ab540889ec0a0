"""A voice detector on many microphones, and the chat example."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks import loops, models, peers
from tests.support.nets import parsed


def test_each_of_100_microphones_gets_the_answers_that_it_would_alone(cpu, downloads):
    path, sound = models.silero_vad(), loops.sound()
    vad = cpu.load(path, carry={"stateN": "state"}, constants={"sr": 16000}, fallback=False)
    microphones = [sound[start : start + 6] for start in np.arange(100) * 9 // 10]
    heard = cpu.stream(lambda x: loops.listen_with_state(x, vad), microphones, max_in_flight=100)
    peer = peers.onnx_runtime_at_any_shape(path, 1)
    for chunks, found in list(heard):
        np.testing.assert_equal(found, loops.listen_with_state(chunks, vad))
        for ours, theirs in zip(found, loops.listen(chunks, peer), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_chat_example_keeps_each_conversations_history(tmp_path):
    """This model's next token is the number of tokens that it has read. Each text is one token."""
    words = {f"w{number}": number for number in range(30)} | {"<|im_end|>": 30}
    Tokenizer(WordLevel(words, "w0")).save(str(tmp_path / "tokenizer.json"))
    past, present = '"past_key_values.0"', '"present.0"'
    model = parsed(
        f"(int64[1, n] input_ids, int64[1, m] {past}) => (float[] logits, int64[1, k] {present})",
        f"""
        {present} = Concat<axis = 1>({past}, input_ids)
        count = Size({present})
        is_next = Equal(count, numbers)
        logits = Cast<to = 1>(is_next)
        """,
        numbers=np.arange(31).reshape(1, 1, 31),
    )
    onnx.save(model, tmp_path / "model.onnx")
    script = Path(__file__).parents[2] / "examples/chat.py"
    command = [sys.executable, script, tmp_path / "model.onnx", "--temperature=0", "--tokens=3"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (printed.count("w2 w3 w4"), printed.count("w6 w7 w8")) == (4, 2)
