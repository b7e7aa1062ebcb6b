"""The world model `warp`, which draws each predicted frame from the last real one."""
