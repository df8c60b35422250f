"""Brings archived LangGraph threads back when their users return."""

from coldthread.errors import ColdthreadError
from coldthread.saver import RehydratingSaver

__all__ = ["ColdthreadError", "RehydratingSaver"]
