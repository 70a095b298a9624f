//! Debian's coreutils and other programs, each rewritten and given a job.
//!
//! A job is a shell script in which `$p` is the program. It must print the same, end the same and
//! leave the same files with the original and with the rewritten file.

use crate::harness::check::stats_of;
use crate::harness::launch::{STATS_FILE, execute, ptrpress};
use crate::harness::{installed, test};
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::fs;
use std::path::Path;

/// A name and a job on each line.
const COREUTILS: &str = r#"
[ $p -d tree -a 3 -lt 4 ] && echo yes
arch $p
b2sum $p words pairs
base32 $p words
base64 $p words | $p -d
basename $p -s .c /a/b.c /d/e.c
basenc $p --base16 pairs
cat $p -n words pairs
chcon $p -t none_t missing || echo $?
chgrp $p -R "$(id -g)" tree
chmod $p -Rv go-r tree | sort
chown $p -R "$(id -u)" tree
chroot $p / echo inside || echo $?
cksum $p words
comm sort words > a; sort -u words | sed 1~3d > b; $p a b
cp $p -a tree copy
csplit $p words 100 /^w7/ '{3}'
cut $p -d ' ' -f 2 pairs
date $p -u -d '2001-02-03 + 5 weeks' +%F.%A
dd $p if=words of=upper conv=ucase status=none; cat upper
df $p --output=target,size /
dir $p -R tree
dircolors $p -p | $p -b -
dirname $p /a/b/c d/e
du $p -ab tree | sort
echo $p -e 'a\tb' c
env $p -u HOME A=1 printenv A
expand tr ' ' '\t' < pairs | $p -t 7
expr $p abcdef : 'a\(.*\)e' \& 12345678901234567890 \* 99
factor seq 100000 100500 | $p
false $p || echo $?
fmt $p -w 50 words
fold $p -w 3 pairs
groups $p
head $p -n -1500 words
hostid $p
id $p
install $p -D -m 640 words a/b/c
join sort pairs > a; $p a a
link $p words other
ln $p -sr words tree/a/link
logname $p || echo $?
ls $p -lRn --time-style=+ tree
md5sum $p words | $p -c
mkdir $p -pv x/y/z
mkfifo $p -m 600 pipe
mknod $p pipe p
mktemp rm "$($p -p . XXXXXX)"
mv $p -v tree/a tree/moved
nice $p -n 3 nice
nl $p -b 'pw[12]' words
nohup $p cat pairs
nproc $p
numfmt seq 1000 7777 999999 | $p --to=iec
od $p -A x -t x2z words
paste $p words pairs
pathchk $p -p words 'a b' || echo $?
pinky $p -l root
pr $p -3 -D none words
printenv A=1 $p A
printf $p '%5.2f %q %x\n' 3.14159 'a b' 255
ptx head -300 pairs | $p
pwd basename "$($p -P)"
readlink ln -s words link; $p link
realpath $p --relative-to=tree/a tree/b/../../words
rm $p -rv tree | sort
rmdir mkdir -p x/y; $p -pv x/y
runcon $p none true || echo $?
seq $p -w 1 0.25 90
sha1sum $p words
sha224sum $p words
sha256sum $p words
sha384sum $p words
sha512sum $p words
shred $p -n 0 -zx pairs; cksum pairs
shuf $p --random-source=pairs words
sleep $p 0.01 0.01
sort $p -k 2 -S 16K -T . pairs
split $p -l 300 words
stat $p -c '%n %s %a %F' words tree
stdbuf $p -oL cat pairs
stty $p -F words || echo $?
sum $p -s words
sync $p words
tac $p words
tail cat words | $p -n 1500
tee $p a b < words
test $p words -ef words && echo yes
timeout $p 0.05 sleep 5 || echo $?
touch $p -d 2001-02-03 new; date -r new +%F
tr $p a-z A-Z < words
true $p && echo yes
truncate $p -s 100 words
tsort $p pairs
tty $p || echo $?
uname $p -sm
unexpand sed 's/^/        /' words | $p
uniq sort words | $p -c
unlink $p words
users $p words
vdir $p -n --time-style=+ tree
wc $p words pairs
who $p -q words
whoami $p
yes $p a b | head -5000
"#;

const OTHERS: &str = r#"
addr2line $p -fe /bin/sh 0x5000
ar $p rcD a.a words pairs; $p t a.a
as printf 'f: mov $1, %%eax\n.rept 500\ncall f\n.endr\n' | $p -o a.o; cksum a.o
bash $p -c 'declare -A n; while read -r a b; do ((n[$a]++)); done < pairs; echo ${#n[@]} $(echo sub)'
c++filt echo _ZNSt6vectorIiSaIiEE9push_backERKi | $p
cmark sed 's/^/- *a* /' words | $p
cmp $p -l words pairs || echo $?
dash $p -c 'f() { echo "$1" | rev; }; for w in $(head -20 words); do f "$w"; done'
diff sed 5~7d words | $p -u --label a --label b words - || echo $?
diff3 sed 5d words > a; sed 900d words > b; $p -m a words b
dot (echo 'digraph {'; head -40 pairs | sed 's/ / -> /'; echo '}') | $p -Tplain
dpkg-query $p -W -f '${Package}\n' 'core*'
find $p tree -name 'f1*' -type f | sort
flock $p words cat pairs
gawk $p '{ n[$1]++ } END { print length(n) }' pairs
getopt $p -o ab: -l long: -- -a --long x rest
grep $p -Ef words -c pairs
gzip $p -9nc words | $p -d
iconv $p -f ascii -t utf-16le words | cksum
jq $p -Rn '[inputs | split(" ")] | group_by(.[0]) | length' pairs
lua5.4 $p -e 'local t = {} for w in io.lines("words") do t[#t + 1] = {w} end print(#t)'
namei $p -m tree/a/f1
nm $p -D /bin/sh
objcopy $p -I binary -O elf64-x86-64 words a.o; cksum a.o
readelf $p -aW /bin/sh
rev $p pairs
sed $p -E 's/w([0-9])(.*)/\2\1/' words
size $p -A /bin/sh
sqlite3 $p :memory: 'create table t(w)' '.import words t' 'select count(distinct w) from t'
strings $p /bin/sh
tar $p --sort=name --mtime=@0 -cf a.tar tree; $p -tf a.tar
tidy sed 's/^/<p>/' words | $p -q || echo $?
xargs $p -n 400 echo < words
xmllint (echo '<a>'; sed 's|.*|<b>&</b>|' words; echo '</a>') | $p --xpath 'count(//b)' -
"#;

/// These end in an `exec` or a signal, and so may write no stats.
const NEVER_EXIT: [&str; 6] = ["chroot", "env", "nice", "nohup", "stdbuf", "yes"];

fn jobs(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    table.lines().filter_map(|line| line.split_once(' '))
}

pub fn tests() -> Vec<Trial> {
    let mut tests = vec![test(
        "rewrite::programs::cover_coreutils".into(),
        cover_coreutils,
    )];
    for (name, job) in jobs(COREUTILS).chain(jobs(OTHERS)) {
        let body = move |directory: &Path| does_the_same(directory, name, job);
        tests.push(test(format!("rewrite::programs::{name}"), body));
    }
    tests
}

fn cover_coreutils(directory: &Path) -> Result<()> {
    installed("dpkg-query")?;
    let files = execute(directory, &["dpkg-query", "-L", "coreutils"])?.output();
    let programs = files.lines().filter(|path| !Path::new(path).is_symlink());
    let names: Vec<_> = programs
        .filter_map(|path| Some(path.split_once("bin/")?.1))
        .collect();
    ensure!(names.len() > 100, "coreutils has only {names:?}");
    for name in names {
        ensure!(
            jobs(COREUTILS).any(|job| job.0 == name),
            "{name} has no job"
        );
    }
    Ok(())
}

fn does_the_same(directory: &Path, name: &str, job: &str) -> Result<()> {
    let original = installed(name).or_else(|_| installed(&format!("/usr/sbin/{name}")))?;
    let program = directory.join(name);
    let run = |variant: &str| {
        let place = directory.join(variant);
        fill(&place.join("work"))?;
        let script = format!("cd work; {job}\necho $?; find . -printf '%p %y %m %s %l\\n' | sort");
        let variables = [
            format!("p={}", program.display()),
            format!("PTRPRESS_STATS={}", place.join(STATS_FILE).display()),
        ];
        let [p, stats] = variables.each_ref().map(String::as_str);
        execute(
            &place,
            &[
                "env",
                "-i",
                "PATH=/usr/bin:/bin",
                p,
                stats,
                "sh",
                "-c",
                &script,
            ],
        )
    };
    fs::copy(&original, &program)?;
    let native = run("native")?;
    let (input, output) = (original.to_string_lossy(), program.to_string_lossy());
    let command = [
        &ptrpress(),
        "rewrite",
        "--threshold=0",
        &input,
        "-o",
        &output,
    ];
    let rewriting = execute(directory, &command)?;
    ensure!(rewriting.status.success(), "{}", rewriting.describe());
    let ours = run("rewritten")?;

    ensure!(
        native.output().contains("0\n. d "),
        "the job failed: {}",
        native.describe()
    );
    ensure!(
        (&ours.stdout, &ours.stderr) == (&native.stdout, &native.stderr),
        "natively: {}\nrewritten: {}",
        native.describe(),
        ours.describe()
    );
    if !NEVER_EXIT.contains(&name) {
        stats_of(&ours)?;
    }
    Ok(())
}

/// The files that every job starts with.
fn fill(directory: &Path) -> Result<()> {
    for folder in ["tree/a", "tree/b"].map(|folder| directory.join(folder)) {
        fs::create_dir_all(&folder)?;
        for number in 0..12 {
            fs::write(folder.join(format!("f{number}")), "x".repeat(number))?;
        }
    }
    let words = (0..2000).map(|line| format!("w{}\n", line * 7919 % 1500));
    fs::write(directory.join("words"), words.collect::<String>())?;
    let pairs = (0..2000).map(|line| format!("w{} w{}\n", line % 900, line % 900 + 1 + line % 37));
    Ok(fs::write(
        directory.join("pairs"),
        pairs.collect::<String>(),
    )?)
}
