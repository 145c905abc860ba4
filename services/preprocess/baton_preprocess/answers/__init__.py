"""Plans an answer's form: its tool calls, its reasoning and the grammar that it must follow."""
