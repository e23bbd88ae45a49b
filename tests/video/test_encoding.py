import os
import threading
from pathlib import Path

import pytest

from errnet_trt.system.overwrite import OutputPath
from errnet_trt.video import clips, encoding
from errnet_trt.workflows.predict import predict
from tests.support.streams import read_frame_times
from tests.video.test_clips import write_clip

GAP_MILLISECONDS = [0, 40, 7 * 3_600_000, 7 * 3_600_000 + 40, 7 * 3_600_000 + 80]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_seven_hour_gap_preserves_timestamps(small_graph_path, name, is_live):
    write_clip(name, GAP_MILLISECONDS, codec_options={"bf": "0"})
    if is_live:
        os.mkfifo("pipe")
        threading.Thread(target=Path("pipe").write_bytes, args=[Path(name).read_bytes()], daemon=True).start()
    assert not predict("pipe" if is_live else name, "out").failed
    expected = [milliseconds / 1000 for milliseconds in GAP_MILLISECONDS]
    assert read_frame_times(*Path("out").iterdir()) == pytest.approx(expected, abs=1e-4, rel=0)


def test_gap_beyond_declared_duration_repeats_frame():
    write_clip("a.ts", GAP_MILLISECONDS, codec_options={"bf": "0"})
    with clips.open_clip(Path("a.ts")) as clip:
        clip.duration = 0
        with encoding.write_clip(OutputPath(Path("out.mp4"), None), clip, {"format": 2}) as writer:
            for frame in clip.read_frames():
                writer.write(frame.load_pixels(), frame)
    times = read_frame_times("out.mp4")
    assert [round(1000 * seconds) for seconds in times[:2] + times[3:]] == GAP_MILLISECONDS
