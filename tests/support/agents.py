"""Requests in the shapes that coding agents send, a few turns into their work."""

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

CODEX = {
    "model": "gpt-x",
    "instructions": "You write code.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "Fix it."}],
            "internal_chat_message_metadata_passthrough": {"turn_id": "1"},
        },
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "q"}},
        {
            "type": "function_call",
            "call_id": "1",
            "namespace": "mcp__files__",
            "name": "read",
            "arguments": "{}",
        },
        {"type": "function_call_output", "call_id": "1", "output": "old line"},
        {
            "type": "custom_tool_call",
            "call_id": "2",
            "status": "completed",
            "name": "apply_patch",
            "input": "+new",
        },
        {
            "type": "custom_tool_call_output",
            "call_id": "2",
            "output": [{"type": "input_text", "text": "Done"}],
        },
    ],
    "tools": [
        {"type": "function", "name": "read", "strict": False, "parameters": PATH},
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
        },
        {
            "type": "namespace",
            "name": "mcp__files__",
            "description": "Remote files.",
            "tools": [{"type": "function", "name": "read", "defer_loading": True, "parameters": PATH}],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "high", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"x-codex-installation-id": "1"},
}

CLAUDE_CODE = {
    "model": "claude-x",
    "max_tokens": 32000,
    "system": [{"type": "text", "text": "You write code.", **CACHED}],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Fix it.", **CACHED},
                {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It is broken."}},
            ],
        },
        {"role": "system", "content": "Only for the first turn.", "clear_at": "next_user_message"},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "opaque"},
                {"type": "thinking", "thinking": "Look first.", "signature": "x"},
                {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "content": [
                        {"type": "text", "text": "old line"},
                        {"type": "tool_reference", "tool_name": "Edit"},
                    ],
                }
            ],
        },
        {
            "role": "system",
            "content": [
                {"type": "text", "text": "Plan mode is off."},
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Plan"}},
                {
                    "type": "tool_addition",
                    "tool": {
                        "type": "tool_definition",
                        "definition": {"name": "Write", "input_schema": PATH},
                    },
                },
            ],
            "output_config": {"effort": "low"},
        },
    ],
    "tools": [
        {"name": "Read", "description": "Reads.", "input_schema": PATH, "input_examples": [{"path": "b"}]},
        {"name": "Edit", "input_schema": PATH, "defer_loading": True, "eager_input_streaming": True},
        {"name": "Plan", "input_schema": PATH},
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
    ],
    "metadata": {"user_id": "u"},
    "thinking": {"type": "adaptive"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}
