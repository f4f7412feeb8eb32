"""Tokenizers: on the host by the `tokenizers` library, and in an export's graph."""
