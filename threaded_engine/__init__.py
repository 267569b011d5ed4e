"""An embeddable, thread-safe, hot-reloading LLM engine on MLX."""

from .async_engine import AsyncEngine
from .collector import RequestOutputCollector
from .config.engine import EngineConfig
from .config.generation import GenerationConfig
from .debug import register_debug_func
from .engine import Engine
from .errors import ConfigError, EngineError, OverloadedError, RequestError
from .interface import ThreadedEngine
from .output import RequestOutput, RequestStreamState, TokenLogprob, ToolCall
from .request import ChatData, ImageData, Request, TextData, TokenData
from .trace import EventTraceRecorder

__all__ = [
    "AsyncEngine",
    "ChatData",
    "ConfigError",
    "Engine",
    "EngineConfig",
    "EngineError",
    "EventTraceRecorder",
    "GenerationConfig",
    "ImageData",
    "OverloadedError",
    "Request",
    "RequestError",
    "RequestOutput",
    "RequestOutputCollector",
    "RequestStreamState",
    "TextData",
    "ThreadedEngine",
    "TokenData",
    "TokenLogprob",
    "ToolCall",
    "register_debug_func",
]
