"""Download the authors' checkpoint."""

from pathlib import Path

from ..errors import Refusal, summarize_error
from ..system.cache import get_cache_dir
from ..system.files import write_atomically
from ..system.install import require_modules
from ..system.progress import log
from .checkpoint import read_state

URL = "https://drive.google.com/uc?id=1z0RFqIEqQegfWyTBKztbvrYo-vTGT7LL"
TERMS = "The ERRNet authors' weights are for research and education only: see github.com/GewelsJI/ERRNet."


def fetch_official_checkpoint() -> Path:
    """Return the cached checkpoint's path, downloading it on a cache miss. Only a readable checkpoint is cached."""
    log.warning(TERMS)
    path = get_cache_dir() / "ERRNet_Snapshot.pth"
    if path.exists():
        return path
    require_modules("--weights official", "gdown")
    import gdown

    with write_atomically(path) as temporary_path:
        try:
            with temporary_path.open("wb") as file:
                gdown.download(URL, file, use_cookies=False, timeout=60)
            read_state(temporary_path)
        except (gdown.exceptions.DownloadError, OSError, Refusal) as error:
            cause = summarize_error(error).replace(str(temporary_path), "the response")
            raise Refusal(
                f"The authors' weights could not be downloaded: {cause}\n"
                f"Download {URL} in a browser, and pass that file as --weights."
            ) from None
    return path
