-- A watched client ends each statement with a comment. The triggers look for it, and answer with
-- a notice of SQLSTATE RW001, which PostgreSQL sends to that client alone. Nothing is kept in the
-- session, so pools and PgBouncer need no care. The level INFO passes any client_min_messages.

CREATE SCHEMA IF NOT EXISTS rollwatch;
GRANT USAGE ON SCHEMA rollwatch TO PUBLIC;

-- A write inside a function may be rolled back by an EXCEPTION block, which the client never hears
-- of. So such notices are numbered by a setting that is rolled back with them, and a deferred
-- trigger tells the last number at the commit. This table only carries that trigger, and is empty.
CREATE UNLOGGED TABLE IF NOT EXISTS rollwatch.commits ();

CREATE OR REPLACE FUNCTION rollwatch.confirm() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('rollwatch.awaits_commit', '', true);
    RAISE INFO USING ERRCODE = 'RW001', MESSAGE = format(
        '{"kind":"kept","time":%s,"number":%s}',
        (date_part('epoch', clock_timestamp()) * 1e6)::bigint,
        coalesce(nullif(current_setting('rollwatch.notices', true), ''), '0'));
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS confirm ON rollwatch.commits;
CREATE CONSTRAINT TRIGGER confirm AFTER INSERT ON rollwatch.commits
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION rollwatch.confirm();

CREATE OR REPLACE FUNCTION rollwatch.number_notice() RETURNS integer LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    place tid;
    latest integer := coalesce(nullif(current_setting('rollwatch.notices', true), ''), '0');
BEGIN
    IF current_setting('rollwatch.awaits_commit', true) IS DISTINCT FROM 'on' THEN
        PERFORM set_config('rollwatch.notices', (latest + 1)::text, true),
                set_config('rollwatch.awaits_commit', 'on', true);
        INSERT INTO rollwatch.commits DEFAULT VALUES RETURNING ctid INTO place;
        DELETE FROM rollwatch.commits WHERE ctid = place;
    END IF;
    RETURN set_config('rollwatch.notices', (latest + 1)::text, true);
END $$;

-- Anyone can add the comment, so a notice must show no row that its reader could not select.
CREATE OR REPLACE FUNCTION rollwatch.may_show(relation oid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    reader name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    IF reader = current_user THEN
        RETURN has_table_privilege(relation, 'SELECT') AND NOT row_security_active(relation);
    END IF;
    RETURN has_table_privilege(reader, relation, 'SELECT')
        AND NOT (SELECT relrowsecurity FROM pg_catalog.pg_class WHERE oid = relation);
END $$;

-- INSERT ... ON CONFLICT DO NOTHING shows no trigger the rows that it relies on. So the unique
-- columns of each proposed row are noted, and looked up afterwards if some were not inserted.
CREATE OR REPLACE FUNCTION rollwatch.note_proposal() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    noted text := current_setting('rollwatch.proposals', true);
BEGIN
    IF TG_LEVEL = 'STATEMENT' THEN
        PERFORM set_config('rollwatch.proposing', TG_ARGV[0], true),
                set_config('rollwatch.proposals', '', true),
                set_config('rollwatch.proposed', '0', true)
        WHERE coalesce(current_setting('rollwatch.proposing', true), '') = '';
    ELSIF current_setting('rollwatch.proposing') = TG_ARGV[0] THEN
        PERFORM set_config('rollwatch.proposed',
                           (current_setting('rollwatch.proposed')::bigint + 1)::text, true);
        IF octet_length(noted) < 131072 THEN
            PERFORM set_config('rollwatch.proposals', noted || ',' || json_object_agg(key, value), true)
            FROM json_each(row_to_json(NEW))
            WHERE jsonb_path_query_array(TG_ARGV[0]::jsonb, '$.unique[*][*]') ? key;
        END IF;
    END IF;
    RETURN NEW;
EXCEPTION WHEN OTHERS THEN
    RETURN NEW;
END $$;

CREATE OR REPLACE FUNCTION rollwatch.conflicting(relation regclass, watched jsonb, inserted integer)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    proposals json := '[' || substr(current_setting('rollwatch.proposals'), 2) || ']';
    proposed bigint := current_setting('rollwatch.proposed');
    names text;
BEGIN
    IF proposed > inserted THEN
        IF json_array_length(proposals) < proposed THEN
            RAISE program_limit_exceeded;
        END IF;
        FOR names IN
            SELECT (SELECT string_agg(quote_ident(each), ',') FROM jsonb_array_elements_text(list) each)
            FROM jsonb_array_elements(watched -> 'unique') list
        LOOP
            RETURN QUERY EXECUTE format(
                'SELECT row_to_json(found.*)::text FROM %1$s found WHERE (%2$s) IN '
                '(SELECT %2$s FROM json_populate_recordset(NULL::%1$s, $1))', relation, names)
            USING proposals;
        END LOOP;
    END IF;
END $$;

-- The time is taken while the rows are locked, so it gives the true order of each row's changes.
-- PL/pgSQL sets up each expression anew in each transaction, so the usual statement, which changes
-- one row, meets only one query and one test. The LIMITs also keep the plans cheap: one that was
-- made for a huge statement would be compiled again for each small one.
CREATE OR REPLACE FUNCTION rollwatch.report() RETURNS trigger LANGUAGE plpgsql
SET TimeZone = 'UTC' AS $$
DECLARE
    olds text[];
    news text[];
    adopted text[];
    line text;
    bytes bigint;
    number integer := 0;
    stack text;
BEGIN
    GET DIAGNOSTICS stack = PG_CONTEXT;
    IF TG_OP = 'UPDATE' THEN
        SELECT ARRAY(SELECT row_to_json(old_rows.*)::text FROM old_rows LIMIT 2),
               ARRAY(SELECT row_to_json(new_rows.*)::text FROM new_rows LIMIT 2) INTO olds, news;
    ELSIF TG_OP = 'INSERT' THEN
        SELECT ARRAY(SELECT row_to_json(new_rows.*)::text FROM new_rows LIMIT 2) INTO news;
    ELSIF TG_OP = 'DELETE' THEN
        SELECT ARRAY(SELECT row_to_json(old_rows.*)::text FROM old_rows LIMIT 2) INTO olds;
    END IF;

    -- Whatever is not surely the usual case takes the long way, with every check.
    IF (cardinality(coalesce(olds, news)) = 1
        AND coalesce(octet_length(olds[1]), 0) + coalesce(octet_length(news[1]), 0) <= 33554432
        AND strpos(stack, E'\n') = 0
        AND coalesce(current_setting('rollwatch.proposing', true), '') = ''
        AND current_setting('log_min_messages') = 'warning'
        AND coalesce(nullif(current_setting('role'), 'none'), session_user) = current_user
        AND has_table_privilege(TG_RELID, 'SELECT') AND NOT row_security_active(TG_RELID)
    ) IS NOT TRUE THEN
        IF strpos(stack, E'\n') > 0 THEN
            number := rollwatch.number_notice();
        END IF;
        bytes := octet_length(array_to_string(olds || news || ''::text, ''));
        IF cardinality(olds) = 2 THEN
            FOR line IN SELECT row_to_json(old_rows.*)::text FROM old_rows OFFSET 2 LIMIT 9999 LOOP
                olds := olds || line;
                bytes := bytes + octet_length(line);
                EXIT WHEN bytes > 33554432;
            END LOOP;
        ELSIF TG_OP = 'TRUNCATE' THEN
            FOR line IN EXECUTE format(
                'SELECT row_to_json(old_rows.*)::text FROM ONLY %s old_rows LIMIT 10001',
                TG_RELID::regclass)
            LOOP
                olds := olds || line;
                bytes := bytes + octet_length(line);
                EXIT WHEN bytes > 33554432;
            END LOOP;
        END IF;
        IF cardinality(news) = 2 THEN
            FOR line IN SELECT row_to_json(new_rows.*)::text FROM new_rows OFFSET 2 LIMIT 9999 LOOP
                news := news || line;
                bytes := bytes + octet_length(line);
                EXIT WHEN bytes > 33554432;
            END LOOP;
        END IF;
        IF TG_OP = 'INSERT' AND current_setting('rollwatch.proposing', true) = TG_ARGV[0] THEN
            PERFORM set_config('rollwatch.proposing', '', true);
            FOR line IN SELECT rollwatch.conflicting(TG_RELID, TG_ARGV[0]::jsonb, cardinality(news))
            LOOP
                adopted := adopted || line;
                bytes := bytes + octet_length(line);
                EXIT WHEN bytes > 33554432;
            END LOOP;
        END IF;

        IF bytes = 0 AND NOT (TG_OP = 'TRUNCATE' AND row_security_active(TG_RELID)) THEN
            RETURN NULL;
        ELSIF bytes > 33554432 OR greatest(cardinality(olds), cardinality(news)) > 10000 THEN
            RAISE program_limit_exceeded;
        ELSIF NOT rollwatch.may_show(TG_RELID) THEN
            RAISE insufficient_privilege;
        ELSIF strpos('warning notice error log fatal panic', current_setting('log_min_messages')) = 0
        THEN
            RAISE SQLSTATE 'RW002';  -- the notice would be written to the server's log
        END IF;
    END IF;
    RAISE INFO SQLSTATE 'RW001' USING MESSAGE = format(
        '{"kind":"rows","time":%s,"number":%s,"table":%s,"old":[%s],"new":[%s],"adopted":[%s]}',
        (date_part('epoch', clock_timestamp()) * 1e6)::bigint, number, TG_ARGV[0],
        array_to_string(olds, ','), array_to_string(news, ','), array_to_string(adopted, ','));
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    -- The application's statement goes on, and the client calls its branch unverified.
    RAISE INFO USING ERRCODE = 'RW001', MESSAGE = format(
        '{"kind":"withheld","time":%s,"table":%s,"sqlstate":"%s"}',
        (date_part('epoch', clock_timestamp()) * 1e6)::bigint, TG_ARGV[0], SQLSTATE);
    RETURN NULL;
END $$;

-- Takes a name as it is spelt, as `schema.table`, or as SQL would quote it.
CREATE OR REPLACE FUNCTION rollwatch.find_table(given text) RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    relation regclass := to_regclass(quote_ident(given));
BEGIN
    IF relation IS NULL THEN
        SELECT class.oid INTO relation
        FROM pg_class class JOIN pg_namespace space ON space.oid = relnamespace
        WHERE nspname || '.' || relname = given;
    END IF;
    BEGIN
        relation := coalesce(relation, to_regclass(given));
    EXCEPTION WHEN invalid_name OR syntax_error OR feature_not_supported THEN
    END;
    IF relation IS NULL THEN
        RAISE 'there is no table %', quote_ident(given);
    END IF;
    RETURN relation;
END $$;

CREATE OR REPLACE PROCEDURE rollwatch.watch(tables text[], ignored text[]) LANGUAGE plpgsql AS $$
DECLARE
    has_comment constant text := 'WHEN (current_query() LIKE ''%/*rollwatch*/'')';
    unmatched text[] := ignored;
    chosen record;
    part regclass;
    left_out text[];
    uniques json;
    key_columns text[];
    watched text;
BEGIN
    FOR chosen IN
        SELECT class.oid::regclass AS relation, relkind, relispartition, relrowsecurity, relname,
               CASE nspname WHEN 'public' THEN relname::text ELSE nspname || '.' || relname END AS name
        FROM pg_class class JOIN pg_namespace space ON space.oid = relnamespace
        WHERE class.oid IN (SELECT rollwatch.find_table(each) FROM unnest(tables) each)
    LOOP
        IF chosen.relkind NOT IN ('r', 'p') THEN
            RAISE '% is not a table: choose the tables behind it', chosen.relation;
        ELSIF chosen.relispartition THEN
            RAISE '% is a partition: choose %', chosen.relation, pg_partition_root(chosen.relation);
        END IF;
        WITH indexes AS (
            SELECT indisprimary, ARRAY(
                SELECT attname::text
                FROM unnest(indkey[0:indnkeyatts - 1]) WITH ORDINALITY AS place (attnum, n)
                JOIN pg_attribute USING (attnum) WHERE attrelid = indrelid ORDER BY n) AS names
            FROM pg_index
            WHERE indrelid = chosen.relation AND indisunique AND indpred IS NULL AND indexprs IS NULL
        )
        SELECT (SELECT names FROM indexes WHERE indisprimary), (SELECT json_agg(names) FROM indexes)
        INTO key_columns, uniques;
        IF key_columns IS NULL THEN
            RAISE '% has no primary key, so its rows cannot be told apart: add one', chosen.relation;
        END IF;
        left_out := '{}';
        FOR watched IN
            SELECT attname FROM pg_attribute
            WHERE attrelid = chosen.relation AND attnum > 0 AND NOT attisdropped
                AND ignored && ARRAY[attname::text, chosen.name || '.' || attname]
        LOOP
            IF watched = ANY (key_columns) THEN
                RAISE '% is in the primary key of %, so it cannot be ignored',
                    quote_ident(watched), chosen.relation;
            END IF;
            left_out := left_out || watched;
            unmatched := array_remove(array_remove(unmatched, watched), chosen.name || '.' || watched);
        END LOOP;
        watched := json_build_object(
            'name', chosen.name, 'key', key_columns, 'ignored', left_out, 'unique', uniques);

        -- A statement fires the triggers of the table that it names, and not of its partitions.
        FOR part IN SELECT chosen.relation UNION SELECT relid FROM pg_partition_tree(chosen.relation)
        LOOP
            EXECUTE format(
                'CREATE OR REPLACE TRIGGER rollwatch_insert AFTER INSERT ON %1$s '
                '    REFERENCING NEW TABLE new_rows %2$s EXECUTE FUNCTION rollwatch.report(%3$L);'
                'CREATE OR REPLACE TRIGGER rollwatch_update AFTER UPDATE ON %1$s '
                '    REFERENCING OLD TABLE old_rows NEW TABLE new_rows '
                '    %2$s EXECUTE FUNCTION rollwatch.report(%3$L);'
                'CREATE OR REPLACE TRIGGER rollwatch_delete AFTER DELETE ON %1$s '
                '    REFERENCING OLD TABLE old_rows %2$s EXECUTE FUNCTION rollwatch.report(%3$L);'
                'CREATE OR REPLACE TRIGGER rollwatch_truncate BEFORE TRUNCATE ON %1$s '
                '    %2$s EXECUTE FUNCTION rollwatch.report(%3$L);'
                'CREATE OR REPLACE TRIGGER rollwatch_proposing BEFORE INSERT ON %1$s '
                '    WHEN (current_query() LIKE ''%%/*adopts*/ /*rollwatch*/'') '
                '    EXECUTE FUNCTION rollwatch.note_proposal(%3$L)',
                part, has_comment, watched);
        END LOOP;
        -- Triggers fire in the order of their names, and this one must see the finished row.
        EXECUTE format(
            'CREATE OR REPLACE TRIGGER zz_rollwatch_proposal BEFORE INSERT ON %s FOR EACH ROW '
            'WHEN (current_setting(''rollwatch.proposing'', true) <> '''') '
            'EXECUTE FUNCTION rollwatch.note_proposal(%L)', chosen.relation, watched);
        IF chosen.relrowsecurity THEN
            RAISE WARNING '% has row-level security: the writes of roles that it binds are unverified',
                chosen.relation;
        END IF;
    END LOOP;
    IF unmatched <> '{}' THEN
        RAISE 'none of these tables has a column %', quote_ident(unmatched[1]);
    END IF;
END $$;

GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA rollwatch TO PUBLIC;
