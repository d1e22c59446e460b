"""Synthetic graphs and the conformance cases, for `llmsrv check` and for the tests."""
