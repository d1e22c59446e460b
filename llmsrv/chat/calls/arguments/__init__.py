"""The ways to write the arguments of a call: one file holds the parser and the grammar of each."""
