"""/v1/files: uploads for fine-tuning jobs and batches, and the files that the server makes."""

import asyncio
import re
import shutil
from pathlib import Path
from typing import IO, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from tutelage.formats.files import atomic_write
from tutelage.server.body import limited_stream
from tutelage.server.catalog import Catalog, public
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.pagination import Limit, Order, paginate

PURPOSES = "fine-tune", "batch"
_SUFFIX = re.compile(r"\.[a-z]{1,7}(\.gz)?\Z")  # which the data reader goes by


class Files(Catalog):
    def __init__(self, workspace: Path) -> None:
        super().__init__(workspace / "files", "file-", "file")

    def add(self, content: IO[bytes], filename: str, purpose: str, **internal: Any) -> Json:
        """Of a client's `filename`, only the suffix becomes part of a path."""
        file, suffix = self.new(), _SUFFIX.search(filename.lower())
        file["internal"] = internal | {"name": file["id"] + (suffix[0] if suffix else "")}
        with atomic_write(self.path_of(file)) as partial, partial.open("wb") as target:
            shutil.copyfileobj(content, target)
        file |= {"object": "file", "filename": filename, "purpose": purpose, "status": "processed"}
        self.save(file := file | {"bytes": self.path_of(file).stat().st_size})
        return file

    def path_of(self, file: Json) -> Path:
        return self.folder_of(file) / file["internal"]["name"]

    def meant_for(self, purpose: str, key: str, param: str) -> Json:
        if (file := self.get(key, param))["purpose"] != purpose:
            raise ApiError(400, f"{key} has the purpose {file['purpose']}, and this needs {purpose}.", param)
        return file


def file_routes(files: Files, upload_mb: int) -> APIRouter:
    router = APIRouter()

    @router.post("")
    async def upload(http: Request) -> Json:
        form = await _read_form(http, upload_mb)
        try:
            file, purpose = form.get("file"), form.get("purpose")
            for name in form.keys() - {"file", "purpose"}:
                raise ApiError(400, f"This server does not support {name}.", name, "unsupported_parameter")
            if not (isinstance(file, UploadFile) and file.size):
                raise ApiError(400, "The file is missing or empty.", "file")
            if purpose not in PURPOSES:
                raise ApiError(400, f"purpose must be {' or '.join(PURPOSES)}.", "purpose")
            return public(await asyncio.to_thread(files.add, file.file, file.filename or "upload", str(purpose)))
        finally:
            await form.close()

    @router.get("")
    def list_files(purpose: str = "", after: str = "", limit: Limit = 10_000, order: Order = "desc") -> Json:
        return paginate([public(file) for file in files.all() if purpose in ("", file["purpose"])], after, limit, order)

    @router.get("/{key}")
    def retrieve(key: str) -> Json:
        return public(files.get(key))

    @router.get("/{key}/content")
    def content(key: str) -> Response:
        return FileResponse(files.path_of(files.get(key)), media_type="application/octet-stream")

    @router.delete("/{key}")
    def delete(key: str) -> Json:
        files.delete(files.get(key))
        return {"id": key, "object": "file", "deleted": True}

    return router


async def _read_form(http: Request, upload_mb: int) -> FormData:
    if not http.headers.get("content-type", "").startswith("multipart/form-data"):
        raise ApiError(400, "Send the file as multipart/form-data.", "file")
    stream = limited_stream(http, upload_mb * 2**20, " Split the file, or raise --upload-mb.")
    try:
        return await MultiPartParser(http.headers, stream, max_files=1, max_fields=8).parse()
    except MultiPartException as error:
        raise ApiError(400, error.message, "file") from None
