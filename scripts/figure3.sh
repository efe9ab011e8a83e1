#!/usr/bin/env bash
# Figure 3: t-SNE, without and with STAR. See --help.
exec "$(dirname "$0")/reproduce.sh" figure3 "$@"
