# shellcheck shell=bash
# Installs and starts throwaway servers on loopback. Sourced by scripts/test and bench/run;
# the servers stop and their files go when the sourcing script exits.

servers_dir=$(mktemp -d)
chmod 755 "$servers_dir"
trap stop_servers EXIT
cache=${XDG_CACHE_HOME:-$HOME/.cache}/afterword
tansu=$cache/tansu
sudo=()
[[ $EUID -eq 0 ]] || sudo=(sudo)

# update_packages WHAT DEBIAN_PACKAGE...: updates the package lists, or exits with advice on a system without apt.
update_packages() {
  local what=$1
  shift
  if ! command -v apt-get >/dev/null || ! command -v "${sudo[0]:-true}" >/dev/null; then
    echo "Install $what, put it on the PATH, and run this again. On Debian: apt-get install $*" >&2
    exit 1
  fi
  echo "Installing $what" >&2
  "${sudo[@]}" apt-get update -qq
}

# install_packages WHAT DEBIAN_PACKAGE...
install_packages() {
  update_packages "$@"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${@:2}" >/dev/null
}

# unpack_packages DIRECTORY DEBIAN_PACKAGE...: provides the files of packages whose installation would start a service.
unpack_packages() {
  local dir=$1 downloads package
  downloads=$(mktemp -d -p "$servers_dir")
  (cd "$downloads" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${@:2}")
  mkdir -p "$dir"
  for package in "$downloads"/*.deb; do dpkg-deb --extract "$package" "$dir"; done
}

# install_from_conda_forge DIRECTORY PROGRAM: puts only that program on the PATH, and not the Java or OpenSSL beside it.
install_from_conda_forge() {
  local dir=$1/$2 program=$2
  PATH=$PATH:$dir/exported
  command -v "$program" >/dev/null && return
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, which then installs $program from conda-forge, and run this again." >&2
    exit 1
  fi
  echo "Installing $program in $dir" >&2
  rm -rf "$dir"
  micromamba create --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "$program" >/dev/null
  mkdir "$dir/exported"
  ln -s "../bin/$program" "$dir/exported"
}

# Prints the directory of initdb: the one on the PATH, or else Debian's newest.
postgres_bin() {
  local initdb
  initdb=$(command -v initdb || find /usr/lib/postgresql -name initdb 2>/dev/null | sort -V | tail -n 1)
  [[ -n $initdb ]] && dirname "$(realpath "$initdb")"
}

# PostgreSQL refuses to run as root.
as_server_user() {
  if [[ $EUID -eq 0 ]]; then (cd / && runuser -u nobody -- "$@"); else "$@"; fi
}

# Creates a CA, a certificate for "localhost" that it signs, and a second CA that signs nothing.
make_certificates() {
  local dir=$1 key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
  command -v openssl >/dev/null || install_packages OpenSSL openssl
  for name in ca other-ca; do
    openssl req -x509 "${key[@]}" -days 2 -subj "/CN=$name" -keyout "$dir/$name.key" -out "$dir/$name.crt" 2>/dev/null
  done
  openssl req "${key[@]}" -subj /CN=localhost -keyout "$dir/server.key" 2>/dev/null |
    openssl x509 -req -days 2 -CA "$dir/ca.crt" -CAkey "$dir/ca.key" -set_serial 1 \
      -extfile <(echo subjectAltName=DNS:localhost) -out "$dir/server.crt" 2>/dev/null
  chmod 600 "$dir/server.key"
}

# start_postgres [SETTING...]: exports AFTERWORD_TEST_POSTGRES (a URL) and AFTERWORD_TEST_CERTIFICATES.
start_postgres() {
  local dir=$servers_dir/postgres password port bin
  postgres_bin >/dev/null || install_packages "PostgreSQL 13 or later" postgresql
  bin=$(postgres_bin)
  PATH=$bin:$PATH
  mkdir "$dir"
  make_certificates "$dir"
  password=$(openssl rand -hex 16)
  echo "$password" >"$dir/password"
  [[ $EUID -ne 0 ]] || chown -R nobody "$dir"
  as_server_user "$bin/initdb" -D "$dir/data" -U postgres --pwfile "$dir/password" -A scram-sha-256 \
    -E UTF8 --locale C --no-sync >/dev/null
  printf '%s\n' "listen_addresses = '127.0.0.1'" "unix_socket_directories = ''" "max_connections = 300" \
    "ssl = on" "ssl_cert_file = '$dir/server.crt'" "ssl_key_file = '$dir/server.key'" "$@" >>"$dir/data/postgresql.conf"
  for _ in 1 2 3 4 5; do
    port=$((20000 + RANDOM % 10000))
    if as_server_user "$bin/pg_ctl" start -w -D "$dir/data" -l "$dir/log" -o "-p $port" >/dev/null; then
      export AFTERWORD_TEST_POSTGRES="postgres://postgres:$password@127.0.0.1:$port" AFTERWORD_TEST_CERTIFICATES=$dir
      return
    fi
  done
  cat "$dir/log" >&2
  exit 1
}

# start_mysql [OPTION...]: exports AFTERWORD_TEST_MYSQL (a URL). It starts MariaDB, unless AFTERWORD_TEST_MYSQLD names
# the `mysqld` of a MySQL. It reuses PostgreSQL's certificates, so call start_postgres first.
start_mysql() {
  local dir=$servers_dir/mysql certificates=$AFTERWORD_TEST_CERTIFICATES password port pid
  PATH=$PATH:/usr/sbin
  mkdir "$dir"
  password=$(openssl rand -hex 16)
  printf '%s\n' "CREATE USER tester@'127.0.0.1' IDENTIFIED BY '$password';" \
    "GRANT ALL ON *.* TO tester@'127.0.0.1' WITH GRANT OPTION;" >"$dir/user.sql"
  local options=(--no-defaults --user="$(id -un)" --datadir="$dir/data" --tmpdir="$dir" --log-error="$dir/log.err")
  if [[ -n ${AFTERWORD_TEST_MYSQLD:-} ]]; then
    "$AFTERWORD_TEST_MYSQLD" "${options[@]}" --initialize-insecure
    options+=(--mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency)
  else
    command -v mariadbd >/dev/null || install_packages "MariaDB 10.6 or later" mariadb-server
    mariadb-install-db "${options[@]}" --skip-test-db >/dev/null
    options+=(--userstat)
  fi
  for _ in 1 2 3 4 5; do
    port=$((20000 + RANDOM % 10000))
    "${AFTERWORD_TEST_MYSQLD:-mariadbd}" "${options[@]}" --bind-address=127.0.0.1 --port=$port --socket="$dir/socket" \
      --pid-file="$dir/pid" --init-file="$dir/user.sql" --skip-name-resolve --max-connections=300 \
      --ssl-cert="$certificates/server.crt" --ssl-key="$certificates/server.key" --character-set-server=utf8mb4 \
      --server-id=1 --log-bin=binlog --binlog-format=ROW --binlog-row-metadata=FULL "$@" 2>>"$dir/log.err" &
    pid=$!
    while kill -0 $pid 2>/dev/null; do
      if grep -qs "port: $port  " "$dir/log.err"; then
        export AFTERWORD_TEST_MYSQL="mysql://tester:$password@127.0.0.1:$port"
        return
      fi
      sleep 0.1
    done
  done
  cat "$dir/log.err" >&2
  exit 1
}

# Puts on the PATH the servers that tests start and stop for themselves.
install_brokers_and_pooler() {
  PATH=$PATH:/usr/sbin:$tansu/bin
  command -v nats-server >/dev/null || install_packages "NATS Server 2.9 or later" nats-server
  command -v pgbouncer >/dev/null || install_packages PgBouncer pgbouncer
  install_queues
  install_search_engines
}

install_queues() {
  # Debian's /usr/sbin/rabbitmq-server would run the system's node, so the directories of the real script come first.
  PATH=/usr/lib/rabbitmq/bin:$cache/rabbitmq/usr/lib/rabbitmq/bin:$PATH:$cache/rabbitmq/usr/lib/erlang/bin:$cache/redis
  if ! command -v rabbitmq-server >/dev/null; then
    local erlang
    update_packages "RabbitMQ 3.10 or later" rabbitmq-server
    mapfile -t erlang < <(apt-cache depends --recurse --important rabbitmq-server | grep '^erlang-')
    unpack_packages "$cache/rabbitmq" "${erlang[@]}" rabbitmq-server
    sed -i "s|ROOTDIR=/usr|ROOTDIR='$cache'/rabbitmq/usr|" "$cache/rabbitmq/usr/lib/erlang/bin/erl"
  fi
  if ! command -v redis-server >/dev/null; then
    # Debian's redis-server package holds only a service and this link.
    install_packages "Redis 7 or later" redis-tools
    mkdir -p "$cache/redis"
    ln -sf /usr/bin/redis-check-rdb "$cache/redis/redis-server"
  fi
}

install_search_engines() {
  install_from_conda_forge "$cache" meilisearch
  # OpenSearch refuses to run as root, and other users cannot read root's home.
  if [[ $EUID -eq 0 ]]; then
    install_from_conda_forge /var/cache/afterword opensearch
  else
    install_from_conda_forge "$cache" opensearch
  fi
}

# The benchmark starts OpenSearch by its own script. That finds its files by its path, and needs a directory and a Java
# that conda-forge's package does not lead it to.
prepare_opensearch_launcher() {
  local home
  home=$(realpath "$(dirname "$(realpath "$(command -v opensearch)")")/..")
  PATH=$home/bin:$PATH
  mkdir -p "$home/plugins"
  if [[ -d $home/../../lib/jvm ]]; then export OPENSEARCH_JAVA_HOME=$home/../../lib/jvm; fi
}

build_tansu() {
  if ! command -v tansu >/dev/null; then
    echo "Building Tansu, a Kafka broker, in $tansu. This takes six to twelve minutes, once." >&2
    cargo install --quiet tansu --version 0.6.0 --locked --debug --config profile.dev.debug=false \
      --config profile.dev.debug-assertions=false --features dynostore,libsql --root "$tansu"
  fi
}

# Installs the backup and restore tools that do not come with the database servers.
install_backup_tools() {
  command -v mariadb-backup >/dev/null || install_packages "MariaDB's backup tool" mariadb-backup
  command -v mariadb-dump >/dev/null || install_packages "MariaDB's clients" mariadb-client
  command -v pgrep >/dev/null || install_packages pgrep procps
}

# Debian 12 has promtool only in the package of the Prometheus server, which would start a service. So the package is
# unpacked, and not installed.
install_promtool() {
  local dir=$cache/promtool package=prometheus
  PATH=$PATH:$dir/usr/bin
  command -v promtool >/dev/null && return
  update_packages "promtool, from Prometheus" prometheus
  if [[ -n $(apt-cache show promtool 2>/dev/null) ]]; then package=promtool; fi
  (cd "$servers_dir" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package")
  mkdir -p "$dir"
  dpkg-deb --fsys-tarfile "$servers_dir/$package"_*.deb | tar -x -C "$dir" ./usr/bin/promtool
}

install_browser() {
  command -v chromedriver >/dev/null || install_packages "Chromium and ChromeDriver" chromium chromium-driver
}

stop_servers() {
  if [[ -f $servers_dir/postgres/data/postmaster.pid ]]; then
    as_server_user "$(postgres_bin)/pg_ctl" stop -m immediate -D "$servers_dir/postgres/data" >/dev/null || true
  fi
  if [[ -f $servers_dir/mysql/pid ]]; then
    kill -KILL "$(<"$servers_dir/mysql/pid")" || true
    wait "$(<"$servers_dir/mysql/pid")" 2>/dev/null || true
  fi
  rm -rf "$servers_dir"
}
