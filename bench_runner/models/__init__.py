"""Model sources, tasks, precisions and optimize modes."""
