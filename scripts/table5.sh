#!/usr/bin/env bash
# Table 5: the ablation. See --help.
exec "$(dirname "$0")/reproduce.sh" table5 "$@"
