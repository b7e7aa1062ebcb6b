"""One folder for each family of models, with its encoder, its dynamics and any policy that only it uses."""
