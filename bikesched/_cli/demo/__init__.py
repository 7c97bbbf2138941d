"""The demo. `story` drives the application in `shop`. With `--ui`, `traffic` drives the one in `playground`."""
