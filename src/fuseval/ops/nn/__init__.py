"""The ops that a compiled model call is made of: layers and fused loops."""
