#!/usr/bin/env bash
# Figure 5: the sweeps on ImageNet-R. See --help.
exec "$(dirname "$0")/reproduce.sh" figure5 "$@"
