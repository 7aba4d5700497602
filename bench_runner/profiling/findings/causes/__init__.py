"""The rules, with one module for each family of causes."""
