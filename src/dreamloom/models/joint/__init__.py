"""The world model `joint`, which trains its encoder together with its dynamics."""
