"""From messages and tools to a prompt, and from new tokens to reasoning, content and tool calls."""
