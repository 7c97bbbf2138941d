SELECT polled.*, bikesched_next_tick($2, $3) AS next_tick FROM bikesched_poll($1) polled
