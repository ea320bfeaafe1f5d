"""Reads back what the W&B client recorded in offline mode."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def _records(data):
    """After the file's header come blocks of fragments, each with a checksum, a length and a type."""
    position, parts = HEADER, b""
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) < HEADER:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += HEADER + length
        parts += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(parts)
            parts = b""


def _items(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, path):
        self.folder = Path(path).parent
        self.history, self.metrics, self.artifacts, self.summary, self.config = [], [], [], {}, {}
        for record in _records(Path(path).read_bytes()):
            match record.WhichOneof("record_type"):
                case "run":
                    self.id = record.run.run_id
                    self.config |= _items(record.run.config.update)
                case "config":
                    self.config |= _items(record.config.update)
                case "history":
                    self.history.append(_items(record.history.item))
                case "summary":
                    self.summary |= _items(record.summary.update)
                case "metric":
                    self.metrics.append(record.metric)
                case "artifact":
                    self.artifacts.append(record.artifact)
                case "exit":
                    self.exit_code = record.exit.exit_code

    @classmethod
    def all_under(cls, folder):
        return [cls(path) for path in sorted(Path(folder).rglob("*.wandb"))]

    def curve(self, key):
        """The logged values, each with the trainer's step in its row."""
        return [(row["trainer/global_step"], row[key]) for row in self.history if key in row]

    def table(self, key):
        ((_, path),) = self.curve(f"{key}.path")
        return json.loads((self.folder / "files" / path).read_text())["data"]

    def charts(self):
        """The title and the table's key of each custom chart."""
        panels = [value["panel_config"] for key, value in self.config.items() if ".visualize." in key]
        queries = [panel["userQuery"]["queryFields"][0]["fields"][-1] for panel in panels]
        return [
            (p["stringSettings"]["title"], q["args"][0]["value"])
            for p, q in zip(panels, queries, strict=True)
        ]
