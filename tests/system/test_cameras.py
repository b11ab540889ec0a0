"""The example application with four cameras and a microphone: in virtual time, and for real."""

import subprocess
import sys
import wave

import numpy as np
from PIL import Image

import flowengine as fe
from benchmarks import models
from benchmarks.pipeline import CLASSIFIER, DETECTOR
from examples import cameras
from flowengine.testing import SimulatedDevice, assert_latency

FPS, WORKLOAD = 30, 40e-6


async def run_virtually(flow_engine, folder, duration, fps):
    """Every workload takes the same time, even the classifier's, though zeros give it no boxes."""
    engine = await flow_engine([SimulatedDevice("npu", seconds=WORKLOAD, results="zeros")])
    graph = cameras.labeller(folder / DETECTOR, folder / CLASSIFIER)
    loaded = await cameras.load(engine, graph, models.silero_vad())
    pictures, sound = [Image.new("RGB", (64, 48))], cameras.read_sound(None, duration)
    with engine.trace() as trace:
        found = await cameras.run(engine, loaded, pictures, sound, fps)
    return found, trace


def assert_voice_is_prompt(trace):
    """It takes its own time, and waits for one workload at most."""
    [alone] = {
        s.end - s.start for s in trace.spans if s.tag == "sound at 0.00 s" and s.kind == "compute"
    }
    assert_latency(trace, model="voice", at_most=alone + WORKLOAD)


async def test_a_virtual_minute_meets_every_deadline(
    autojump_clock, flow_engine, downloads, model_folder
):
    found, trace = await run_virtually(flow_engine, model_folder, 60, FPS)
    assert (found.frames, found.dropped_frames) == (cameras.CAMERAS * FPS * 60, 0)
    assert (len(found.speech), found.dropped_chunks) == (60 * cameras.RATE // cameras.CHUNK, 0)
    assert_latency(trace, model="vision", at_most=1 / FPS)
    assert_voice_is_prompt(trace)


async def test_overload_drops_frames_and_no_sound(
    autojump_clock, flow_engine, downloads, model_folder, tmp_path
):
    found, trace = await run_virtually(flow_engine, model_folder, 3, 3 * FPS)
    assert found.dropped_frames > found.frames >= 0.8 * cameras.CAMERAS * FPS * 3
    done = [item for item in trace.items if item.outcome == "done"]
    assert all(item.end - item.read <= item.deadline for item in done)
    assert found.dropped_chunks == 0
    assert_voice_is_prompt(trace)
    fe.write_report(tmp_path / "report.html", trace=trace)
    assert "camera 3, frame 200" in (tmp_path / "report.html").read_text()


def test_the_real_models_see_the_cat(downloads, model_folder, tmp_path):
    """The frames get a deadline that a busy machine cannot miss."""
    with wave.open(str(tmp_path / "hum.wav"), "wb") as file:
        file.setparams((1, 2, cameras.RATE, 0, "NONE", ""))
        file.writeframes((3000 * np.sin(np.arange(8000) / 20)).astype("int16").tobytes())
    files = [model_folder / DETECTOR, model_folder / CLASSIFIER, models.silero_vad()]
    options = ["--sound", "hum.wav", "--seconds", "1", "--fps", "2", "--deadline", "60"]
    command = [sys.executable, cameras.__file__, *files, model_folder / "pictures/chelsea.png"]
    printed = subprocess.check_output([*command, *options], text=True, cwd=tmp_path)
    names = (model_folder / "pictures/imagenet_labels.txt").read_text().splitlines()
    assert printed.startswith("8 frames labelled, 0 dropped. Most seen: ")
    assert "cat" in names[int(printed.split("Most seen: ")[1].split()[0])]
    assert "0 with speech" in printed
    assert "camera 3, frame 1" in (tmp_path / "report.html").read_text()
