from dataclasses import dataclass, field


@dataclass
class Settings:
    epochs: int = 1
    layers: list = field(default_factory=lambda: [8])


settings = Settings()
