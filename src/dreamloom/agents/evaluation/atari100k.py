"""The games of the Atari 100k benchmark, with their published scores."""

from dreamloom.config.schema import EnvConfig
from dreamloom.envs.atari import game_name

# The published scores of random play, a human and DIAMOND (the mean of its five seeds).
PUBLISHED = {
    "Alien": (227.8, 7127.7, 744.1),
    "Amidar": (5.8, 1719.5, 225.8),
    "Assault": (222.4, 742.0, 1526.4),
    "Asterix": (210.0, 8503.3, 3698.5),
    "BankHeist": (14.2, 753.1, 19.7),
    "BattleZone": (2360.0, 37187.5, 4702.0),
    "Boxing": (0.1, 12.1, 86.9),
    "Breakout": (1.7, 30.5, 132.5),
    "ChopperCommand": (811.0, 7387.8, 1369.8),
    "CrazyClimber": (10780.5, 35829.4, 99167.8),
    "DemonAttack": (152.1, 1971.0, 288.1),
    "Freeway": (0.0, 29.6, 33.3),
    "Frostbite": (65.2, 4334.7, 274.1),
    "Gopher": (257.6, 2412.5, 5897.9),
    "Hero": (1027.0, 30826.4, 5621.8),
    "Jamesbond": (29.0, 302.8, 427.4),
    "Kangaroo": (52.0, 3035.0, 5382.2),
    "Krull": (1598.0, 2665.5, 8610.1),
    "KungFuMaster": (258.5, 22736.3, 18713.6),
    "MsPacman": (307.3, 6951.6, 1958.2),
    "Pong": (-20.7, 14.6, 20.4),
    "PrivateEye": (24.9, 69571.3, 114.3),
    "Qbert": (163.9, 13455.0, 4499.3),
    "RoadRunner": (11.5, 7845.0, 20673.2),
    "Seaquest": (68.4, 42054.7, 551.2),
    "UpNDown": (533.4, 11693.2, 3856.3),
}


def human_score(env: EnvConfig) -> float | None:
    """Return the published human score, if `env` is one of the games under the benchmark's protocol."""
    by_name = {game.lower(): human for game, (_, human, _) in PUBLISHED.items()}
    return by_name.get(game_name(env.id).lower()) if env.atari_protocol else None
