"""What a workbook knows of its cells beyond their values, which is all that calamine gives."""
