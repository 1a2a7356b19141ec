"""How a client on another machine moves files.

They have connections of their own, so that no submit, cancel or result waits behind them. The
client speaks, and the controller answers in order.
"""

from sexton.model.jobs import ArrayRecord, File, FileName, Id
from sexton.protocol.agent import FileChunk, ReadFile
from sexton.protocol.client import Heartbeat

ROLE = "files"


class OfferFiles(ArrayRecord, tag=1):
    files: list[File]


class FilesWanted(ArrayRecord, tag=2):
    """Of each that was offered and is missing, how many bytes have arrived before."""

    offsets: dict[str, int]


class FinishUpload(ArrayRecord, tag=3):
    """Follows the chunks of these files, which get no answer of their own."""

    files: list[File]


class RemoveFetched(ArrayRecord, tag=4):
    """The client has unpacked this archive."""

    job: Id
    name: FileName


class CheckFetched(ArrayRecord, tag=6):
    """Of an archive that could not be read. It is an error unless some client has unpacked it."""

    job: Id
    name: FileName


class FilesDone(ArrayRecord, tag=5):
    """Answers those three, once it is on the disk."""

    error: str = ""


ToFileStore = OfferFiles | FileChunk | FinishUpload | ReadFile | RemoveFetched | CheckFetched
FromFileStore = FilesWanted | FilesDone | FileChunk | Heartbeat
