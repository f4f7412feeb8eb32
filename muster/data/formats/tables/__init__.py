"""Reads CSV, TSV and JSON Lines files whose rows are examples: texts, or numbers and categories."""
