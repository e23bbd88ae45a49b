from pathlib import Path

import av
import numpy as np
import pytest

from errnet_trt.system.overwrite import OutputPath
from errnet_trt.video import clips
from errnet_trt.video.audio import AudioTranscoder
from errnet_trt.video.encoding import read_metadata, write_clip, write_recording
from errnet_trt.workflows.predict import predict
from tests.support.streams import BEEP_INTERVAL, encode_clip, find_beeps

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")


def write_overlay(data, suffix, skip_count=0, is_live=False):
    """Write the source's own frames and audio through the overlay writer."""
    Path(f"a.{suffix}").write_bytes(data)
    audio, output_path = AudioTranscoder(), Path("out.mp4")
    with (
        clips.open_clip(Path(f"a.{suffix}")) as clip,
        write_recording(output_path, {"a": 1}, audio)
        if is_live
        else write_clip(OutputPath(output_path, None), clip, {"a": 1}, audio) as writer,
    ):
        for frame in clip.read_frames(audio):
            if frame.index >= skip_count:
                writer.write(frame.load_pixels(), frame)
    return output_path


@pytest.mark.parametrize(
    ("format", "suffix", "options"),
    [
        ("mp4", "mp4", {"audio": "aac", "sample_rate": 44_100}),
        ("matroska", "mkv", {"audio": "libopus", "start": 5}),
        ("mpegts", "ts", {"audio": "mp2", "start": 100}),
        ("avi", "avi", {"audio": "pcm_mulaw", "sample_rate": 8000, "codec": "mjpeg"}),
    ],
)
def test_audio_stays_synchronized_for_any_codec(format, suffix, options):
    assert find_beeps(write_overlay(encode_clip(format, **options), suffix)) == pytest.approx(
        np.array([BEEP_INTERVAL]), abs=0.02
    )


def test_audio_stays_synchronized_after_concatenation_or_dropped_frames():
    data = encode_clip("mpegts", audio="aac", start=1)
    assert find_beeps(write_overlay(data * 2, "ts")) == pytest.approx(np.add([BEEP_INTERVAL], [[0], [1]]), abs=0.06)
    Path("out.mp4").unlink()
    assert find_beeps(write_overlay(data, "ts", 5, is_live=True)) == pytest.approx(
        np.array([BEEP_INTERVAL]) - 0.2, abs=0.02
    )
    assert read_metadata(Path("out.mp4")) == {"a": 1, "whole": True}


def test_only_overlay_has_audio(small_graph_path):
    Path("a.mp4").write_bytes(encode_clip("mp4", 16, audio="aac"))
    predict("a.mp4", "out", save=["mask", "overlay"])
    assert find_beeps("out/a.overlay.mp4") == pytest.approx(np.array([BEEP_INTERVAL]), abs=0.02)
    with av.open("out/a.mp4") as container:
        assert not container.streams.audio
