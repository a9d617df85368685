"""Reading the files that users bring: text, tables, numbers and dates."""
