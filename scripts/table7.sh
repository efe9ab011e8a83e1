#!/usr/bin/env bash
# Table 7: the rehearsal methods. See --help.
exec "$(dirname "$0")/reproduce.sh" table7 "$@"
