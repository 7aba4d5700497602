"""Records a script's outermost modules, with their weights and real calls."""
