"""The frozen networks of perceptual losses and image metrics."""

from dreamloom.config.schema import Config
from dreamloom.nn.pretrained.embeddings import Embedding, EncoderEmbedding, InceptionEmbedding
from dreamloom.nn.pretrained.perceptual import EncoderDistance, Lpips, Perceptual
from dreamloom.nn.pretrained.vision import VisionEncoder

DEFAULT_ENCODER = "facebook/dinov2-small"


class Features:
    def __init__(self, config: Config, encoder: VisionEncoder | None) -> None:
        """`encoder` is stage 1's, which is used unless `features.encoder_name` names another."""
        features = config.features
        if features.encoder_name or encoder is None:
            encoder = VisionEncoder(features.encoder_name or DEFAULT_ENCODER, "features.encoder_name")
        self.encoder = encoder
        self.perceptual: Perceptual = (
            Lpips(*features.lpips_weights) if features.lpips_weights else EncoderDistance(self.encoder, features.blocks)
        )
        self.embedding: Embedding = (
            InceptionEmbedding(features.inception_weights)
            if features.inception_weights
            else EncoderEmbedding(self.encoder)
        )
