"""Starting, following and ending cosilo's processes."""
