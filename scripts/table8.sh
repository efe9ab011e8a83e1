#!/usr/bin/env bash
# Table 8: fusion with FC. See --help.
exec "$(dirname "$0")/reproduce.sh" table8 "$@"
