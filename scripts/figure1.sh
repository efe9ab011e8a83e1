#!/usr/bin/env bash
# Figure 1: Procrustes drift. See --help.
exec "$(dirname "$0")/reproduce.sh" figure1 "$@"
