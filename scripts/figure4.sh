#!/usr/bin/env bash
# Figure 4: the sweeps on CIFAR-100. See --help.
exec "$(dirname "$0")/reproduce.sh" figure4 "$@"
