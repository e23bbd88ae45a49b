"""The routes."""

from collections.abc import Callable
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field

from ... import __version__
from ...contract import SAVE_KINDS
from ...errors import Refusal
from ...inference.options import PredictOptions
from .access import AccessMiddleware, AccessPolicy
from .service import PredictionService
from .uploads import LingerMiddleware, UploadQueue

_STATIC_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_FORM_CONTENT = {
    "schema": {"type": "object", "properties": {"photo": _BINARY_CONTENT["schema"]}, "required": ["photo"]}
}


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")
    threshold: float = Field(
        PredictOptions.threshold, gt=0, lt=1, description="For binary masks, outlines and objects."
    )


class MaskOptions(_Options):
    kind: str = Field("mask", description="As in `predict --save`.", json_schema_extra={"enum": [*SAVE_KINDS]})


class ObjectOptions(_Options):
    min_area: int = Field(PredictOptions.min_area, ge=0, description="The minimum area of an object, in pixels.")


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")


def _create_static_route(name: str, media_type: str) -> Callable[[Request], Response]:
    content = files(__package__).joinpath(name).read_bytes()
    return lambda request: Response(content, headers=_PAGE_HEADERS, media_type=media_type)


def _describe_route(uploads: UploadQueue, access: AccessPolicy, success: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI metadata of a route that accepts a photo. `success` describes its 200 response."""
    problems = {
        "400": "The photo or an option is invalid.",
        "413": f"The body is over {uploads.max_bytes:,} bytes.",
        "503": "The queue is full.",
        "4XX": "The token, the Host header or the origin is rejected, or the upload timed out.",
    }
    body = {
        "required": True,
        "content": {"application/octet-stream": _BINARY_CONTENT, "multipart/form-data": _FORM_CONTENT},
    }
    return {
        "responses": {200: success}
        | {code: {"model": Problem, "description": text} for code, text in problems.items()},
        "openapi_extra": {"requestBody": body},
        "dependencies": [Depends(HTTPBearer())] if access.token else [],
    }


def create_app(service: PredictionService, uploads: UploadQueue, access: AccessPolicy) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="errnet-trt", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(AccessMiddleware, access=access)
    app.add_middleware(LingerMiddleware)
    for path, file in _STATIC_FILES.items():
        app.add_route(path, _create_static_route(*file), include_in_schema=False)

    @app.exception_handler(Refusal)
    async def handle_refusal(request: Request, refusal: Refusal) -> Response:
        return JSONResponse({"detail": str(refusal)}, 400)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_option(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": " ".join(f"{item['loc'][-1]}: {item['msg']}." for item in error.errors())}, 400)

    @app.get("/health")
    async def health(request: Request) -> dict[str, Any]:
        """Responds once the model is loaded. If the server has a token, the model's details require it."""
        return {"status": "ok", **(service.describe_model() if access.is_authorized(request.headers) else {})}

    png_response = {"description": "A PNG, as `predict` writes it.", "content": {"image/png": _BINARY_CONTENT}}

    @app.post("/mask", response_class=Response, **_describe_route(uploads, access, png_response))
    async def mask(request: Request, options: Annotated[MaskOptions, Query()]) -> Response:
        """The photo's mask at its upright size, or another `kind` of image."""
        predict_options = PredictOptions((options.kind,), threshold=options.threshold)
        async with uploads.receive_photo(request) as photo:
            return Response(await service.render_png(photo, predict_options), media_type="image/png")

    @app.post("/objects", **_describe_route(uploads, access, {"description": "A line of `predict --objects`."}))
    async def objects(request: Request, options: Annotated[ObjectOptions, Query()]) -> Response:
        """The photo's `width`, `height`, `score` and `objects`, each with its `box`, `area` and `score`."""
        async with uploads.receive_photo(request) as photo:
            return JSONResponse(
                await service.list_objects(photo, PredictOptions(lists_objects=True, **options.model_dump()))
            )

    @app.post("/preview", include_in_schema=False)
    async def create_preview(request: Request) -> Response:
        """The photo and its maps, for the page."""
        async with uploads.receive_photo(request) as photo:
            return JSONResponse(await service.create_preview(photo))

    return app
