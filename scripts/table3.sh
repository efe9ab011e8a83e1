#!/usr/bin/env bash
# Table 3: seconds of training and of inference. See --help.
exec "$(dirname "$0")/reproduce.sh" table3 "$@"
