"""The release that both distributions are of."""

VERSION = "0.1.0"
