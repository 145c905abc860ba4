"""What preprocess, engine and detok workers all do: keep sessions, report, drain, and end themselves when stuck."""

from baton_shared.worker.worker import Handler, Session, Worker

__all__ = ["Handler", "Session", "Worker"]
