CREATE TABLE stock (sku text PRIMARY KEY, qty integer NOT NULL);
CREATE TABLE orders (id serial PRIMARY KEY, sku text NOT NULL REFERENCES stock);
INSERT INTO stock VALUES ('lamp', 10);
