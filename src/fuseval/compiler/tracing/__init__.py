"""Records a call as aten ops: completely, or not at all."""
