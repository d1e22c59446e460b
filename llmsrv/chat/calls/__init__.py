"""Tool calls and reasoning in a reply: each model's syntax, its parser and its grammar."""
