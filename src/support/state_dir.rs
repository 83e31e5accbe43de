//! The state folder: what the controller needs to reach us, and what we need after a restart.
//!
//! | File         | Mode | Holds                                                |
//! |--------------|------|------------------------------------------------------|
//! | `state.json` | 0600 | The local CA with its key, and the local token       |
//! | `term.json`  | 0600 | The controller's last term                           |
//! | `adopted-*`  | 0600 | The same for each Lease in automatic mode            |
//! | `outside.json` | 0600 | The connection that has switched recovery off      |
//! | `ca.crt`     | 0644 | Derived from `state.json`                            |
//! | `kubeconfig` | 0600 | Derived from `state.json` and the address that we got |
//! | `writegate`  | 0755 | In a pod with `--freeze`, our binary for the freezer |
//!
//! The JSON files carry a `version`, and every later release must be able to read them.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::process::geteuid;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The CAs that the controller is to trust. The name is that of a service account's file.
pub(crate) const CA_FILE: &str = "ca.crt";
const VERSION: u32 = 1;
pub(crate) const PRIVATE: u32 = 0o600;
pub(crate) const PUBLIC: u32 = 0o644;
const EXECUTABLE: u32 = 0o755;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot use {path:?}; make it writable, or choose another --state-dir")]
    Io { path: PathBuf, source: io::Error },
    #[error("another sidecar is using {0:?}; give each its own --state-dir")]
    InUse(PathBuf),
    #[error(
        "{0:?} is damaged; delete it and restart the controller too, or choose another --state-dir"
    )]
    Damaged(PathBuf),
    #[error("{0:?} belongs to another user; delete it, or choose another --state-dir")]
    Foreign(PathBuf),
    #[error("{0:?} was written by a newer writegate; upgrade, or choose another --state-dir")]
    TooNew(PathBuf),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

/// A folder that no other sidecar uses while this, or a clone of it, lives.
#[derive(Clone)]
pub(crate) struct StateDir {
    path: PathBuf,
    /// The open folder, on which we hold the lock, or the reason why it has none.
    lock: Arc<io::Result<File>>,
}

impl StateDir {
    pub(crate) fn open(path: PathBuf) -> Result<Self, Error> {
        let io = |source| Error::Io { path: path.clone(), source };
        DirBuilder::new().recursive(true).mode(0o755).create(&path).map_err(io)?;
        let folder = File::open(&path).map_err(io)?;
        let lock = match folder.try_lock() {
            Ok(()) => Ok(folder),
            Err(TryLockError::WouldBlock) => return Err(Error::InUse(path)),
            Err(TryLockError::Error(error)) => Err(error),
        };
        Ok(Self { path, lock: Arc::new(lock) })
    }

    /// Some network file systems cannot lock a folder. It can be used all the same.
    pub(crate) fn lock_error(&self) -> Option<&io::Error> {
        self.lock.as_ref().as_ref().err()
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.path
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Names that are not UTF-8 are left out, since none of ours is.
    pub(crate) fn file_names(&self) -> Result<Vec<String>, Error> {
        let io = |source| Error::Io { path: self.path.clone(), source };
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(io)? {
            names.extend(entry.map_err(io)?.file_name().into_string());
        }
        Ok(names)
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name);
        match fs::remove_file(&path) {
            Err(source) if source.kind() != io::ErrorKind::NotFound => {
                Err(Error::Io { path, source })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }

        let path = self.path(name);
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|mut file| {
            file.read_to_end(&mut bytes)?;
            file.metadata()
        });
        match read {
            // Refuse another user's file, since that user would know the local token in it.
            Ok(file) if file.uid() != geteuid().as_raw() => return Err(Error::Foreign(path)),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(source) => return Err(Error::Io { path, source }),
        }
        match serde_json::from_slice::<Header>(&bytes) {
            Ok(header) if header.version > VERSION => Err(Error::TooNew(path)),
            _ => match serde_json::from_slice::<Versioned<T>>(&bytes) {
                Ok(file) => Ok(Some(file.contents)),
                Err(_) => Err(Error::Damaged(path)),
            },
        }
    }

    pub(crate) fn save(&self, name: &str, contents: &impl Serialize) -> Result<(), Error> {
        let json = serde_json::to_vec(&Versioned { version: VERSION, contents });
        let json =
            json.map_err(|error| Error::Io { path: self.path(name), source: error.into() })?;
        self.write(name, &json, PRIVATE)
    }

    /// Replaces a file in one step. A file that already has these contents and this mode is left
    /// alone, so that a bind mount of it stays valid and a read-only folder can be used.
    pub(crate) fn write(&self, name: &str, contents: &[u8], mode: u32) -> Result<(), Error> {
        let path = self.path(name);
        let has_mode = |meta: fs::Metadata| meta.permissions().mode() & 0o777 == mode;
        if fs::metadata(&path).is_ok_and(has_mode)
            && fs::read(&path).is_ok_and(|old| old == contents)
        {
            return Ok(());
        }
        let draft = self.path(&format!(".{name}.new"));
        replace(&path, &draft, contents, mode).map_err(|source| Error::Io { path, source })
    }

    /// Puts a copy of the running program here, for all users to run. An earlier copy is kept, since
    /// it may be running.
    pub(crate) fn copy_own_binary(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name);
        if path.exists() {
            return Ok(());
        }
        let draft = self.path(&format!(".{name}.new"));
        let binary = std::env::current_exe().and_then(File::open);
        let copied = binary.and_then(|binary| replace(&path, &draft, binary, EXECUTABLE));
        copied.map_err(|source| Error::Io { path, source })
    }
}

fn replace(path: &Path, draft: &Path, mut contents: impl Read, mode: u32) -> io::Result<()> {
    let _ = fs::remove_file(draft);
    let mut file = File::options().write(true).create_new(true).mode(PRIVATE).open(draft)?;
    io::copy(&mut contents, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()?;
    fs::rename(draft, path)
}
