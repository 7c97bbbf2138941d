SELECT described.info, j.payload, j.result, (SELECT n.name FROM bikesched_nodes n WHERE n.id = j.node_id) AS node
FROM bikesched_describe(ARRAY[$1::uuid]) described JOIN bikesched_jobs j ON j.id = $1::uuid
