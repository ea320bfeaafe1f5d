"""Where a study is stored: a SQLite file, or a server that workers share."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback

from ..credentials import PASSWORD_VARIABLE, split_password
from ..errors import SetupError

HEARTBEAT_SECONDS, GRACE_SECONDS = 30, 120
_DAY = 86_400
_LOCK_KEY = zlib.crc32(b"lightning_hypertune")


class Database:
    """The password goes straight to the driver, so no URL that Optuna or SQLAlchemy prints can hold it.

    Attributes:
        url: The address without its password.
        has_lock: Whether `lock` excludes other workers. It does for SQLite and PostgreSQL.
        retry: Queues a lost trial's setting again, once.
    """

    def __init__(self, where: str | os.PathLike[str]) -> None:
        text, password = split_password(os.fspath(where))
        with self._explained("search's storage"):
            url = (
                sqlalchemy.make_url(text) if "://" in text else sqlalchemy.URL.create("sqlite", database=text)
            )
        arguments: dict[str, Any] = {}
        self._file: Path | None = None
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise SetupError(f"The storage {text} names no file. Give one, such as study.db.")
            self._file = Path(str(url.database)).expanduser().absolute()
            url, arguments = url.set(database=str(self._file)), {"timeout": 60}
        elif password := password or os.environ.get(PASSWORD_VARIABLE):
            arguments["password"] = password
        if url.drivername in ("postgresql", "postgres"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "postgresql" and "connect_timeout" not in url.query:
            arguments["connect_timeout"] = 15
        self.url = url.render_as_string()
        self.has_lock = url.get_backend_name() in ("sqlite", "postgresql")
        self.retry = RetryHeartbeatStaleTrialCallback(max_retry=1)
        # A server may drop a connection that idles through a long epoch.
        settings: dict[str, Any] = {"connect_args": arguments, "pool_pre_ping": self._file is None}
        with self._explained(f"storage {self.url}"):
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._engine = sqlalchemy.create_engine(url, **settings)
            with self.lock():
                self._require_sound_file()
                self.storage = RDBStorage(
                    self.url.replace("{", "{{").replace("}", "}}"),  # Optuna takes it for a template.
                    settings,
                    heartbeat_interval=HEARTBEAT_SECONDS,
                    grace_period=GRACE_SECONDS,
                    heartbeat_stale_trial_callback=self.retry,
                )

    def _require_sound_file(self) -> None:
        """Optuna would meet a damaged page only when it first reads that table."""
        if self._file is None or not self._file.is_file():
            return
        try:
            with closing(sqlite3.connect(self._file, timeout=60)) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.OperationalError:  # It is locked or unreadable, which is no damage.
            raise
        except sqlite3.DatabaseError as error:
            verdict = str(error)
        if verdict != "ok":
            raise SetupError(
                f"The study {self._file} is damaged: {verdict.splitlines()[-1]}. Put back a good copy, or "
                "start the search afresh, with a new folder and storage."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """One worker at a time. Otherwise two could both make the tables, or both take the last trial.

        The lock ends with its process.
        """
        if self._file:
            with closing(sqlite3.connect(f"{self._file}.lock", timeout=_DAY)) as connection:
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
                yield
        elif self.has_lock:
            with self._engine.begin() as transaction:
                transaction.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_LOCK_KEY)))
                yield
        else:
            yield

    def close(self) -> None:
        """Drop idle connections. The study makes new ones if it is read again."""
        self._engine.dispose()
        self.storage.engine.dispose()

    @staticmethod
    @contextmanager
    def _explained(subject: str) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except ImportError as error:
            raise SetupError(
                f"The {subject} needs a driver: {error}. For PostgreSQL, run pip install "
                "'lightning-hypertune[postgres]'."
            ) from None
        except (sqlalchemy.exc.SQLAlchemyError, sqlite3.Error, OSError, ValueError, RuntimeError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise SetupError(
                f"The {subject} cannot be opened: {cause}\nGive the path of a SQLite file, or "
                f"postgresql://USER@HOST/DATABASE with its password in {PASSWORD_VARIABLE}."
            ) from None
