"""The one place that holds the version; a controller that travels has no package metadata."""

VERSION = "0.1.0"
